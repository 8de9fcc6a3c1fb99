"""A web service that screens uploaded photos. Needs `fastapi` and `uvicorn`.

Usage: python export/service.py BUNDLE [PORT]
Then:  curl --data-binary @photo.jpg http://127.0.0.1:8000/screen
"""

import asyncio
import sys
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool

from imlvit_deploy import EncodedImage, InputError, Runtime

MAX_UPLOAD_BYTES = 50 * 2**20
ANALYSES_AT_ONCE = 2
"""A small file can hold 250 megapixels, which take gigabytes to analyse. Other uploads wait their turn."""


def create_app(runtime: Runtime, max_upload_bytes: int = MAX_UPLOAD_BYTES) -> FastAPI:
    app = FastAPI(docs_url=None, redoc_url=None)  # Those two pages load scripts from other sites.
    turns = asyncio.Semaphore(ANALYSES_AT_ONCE)

    def analyse(content: bytes) -> dict[str, Any]:
        return runtime.predict(EncodedImage(content, "the upload")).to_dict()

    @app.post("/screen")
    async def screen(request: Request) -> dict[str, Any]:
        """The request's body is the image file."""
        content = bytearray()
        async for chunk in request.stream():  # Counted as it arrives, since a client need not declare its length.
            content += chunk
            if len(content) > max_upload_bytes:
                raise HTTPException(413, f"An upload may have at most {max_upload_bytes:,} bytes.")
        try:
            async with turns:
                return await run_in_threadpool(analyse, bytes(content))
        except InputError as error:
            raise HTTPException(422, str(error)) from None

    return app


def main(bundle: str, port: str = "8000") -> None:
    with Runtime(bundle) as runtime:
        runtime.warm_up()
        uvicorn.run(create_app(runtime), host="127.0.0.1", port=int(port), limit_concurrency=64)


if __name__ == "__main__":
    main(*sys.argv[1:])
