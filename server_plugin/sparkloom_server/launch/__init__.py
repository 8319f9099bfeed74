"""Starting a stock Spark Connect server with the plugin's settings."""
