"""The shadow state: infersan's own account of requests, blocks and transfers."""
