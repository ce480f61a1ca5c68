"""Serve the digit classifier over HTTP with Ray Serve. This needs the extra `ray`.

    serve run --app-dir examples serve_digits:app

POST {"images": [...]}, of shape (batch, 1, 8, 8), to http://127.0.0.1:8000/ and get {"probabilities": [...]}.
"""

import asyncio
from pathlib import Path

from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

import graphkiln


@serve.deployment(ray_actor_options={"num_cpus": 1})
class DigitClassifier:
    def __init__(self, source: bytes) -> None:
        self.model = graphkiln.load(source, threads=1)

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            # `run` releases the GIL, so the replica keeps handling requests meanwhile.
            outputs = await asyncio.to_thread(self.model.run, await request.json())
            return JSONResponse({name: array.tolist() for name, array in outputs.items()})
        except (graphkiln.GraphkilnError, ValueError) as error:
            return JSONResponse({"error": str(error)}, status_code=400)


# The model is passed as bytes, so that replicas on other machines do not need the file.
app = DigitClassifier.bind(Path(__file__).with_name("digits.onnx").read_bytes())
