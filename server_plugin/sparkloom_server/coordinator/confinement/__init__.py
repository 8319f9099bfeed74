"""What a confined tenant may ask of Spark. All that is not listed as allowed is refused."""
