"""What all jobs share: their queue, their retries, and what a kind of job implements."""
