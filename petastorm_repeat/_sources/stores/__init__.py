"""From a URL to a file's bytes: file systems, their clients and retries."""
