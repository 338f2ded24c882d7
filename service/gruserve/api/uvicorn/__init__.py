"""All that extends uvicorn's protocol classes, which are not a stable interface."""
