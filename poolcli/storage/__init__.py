"""Bytes in local directories, zip archives, web servers and S3. Nothing here depends on a file format."""
