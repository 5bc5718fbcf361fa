"""The OpenAI-compatible server. Start at `app`; only it and `server` need FastAPI and uvicorn."""
