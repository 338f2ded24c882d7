"""Plain FastAPI as one would first write it, on its fastest settings: pydantic, `async def`, no batching."""

import sys
from importlib import import_module

import numpy as np
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

app = FastAPI()
model = import_module(sys.argv[2]).PeerModel()


class Step(BaseModel):
    session: int
    inputs: list[list[float]]


class Rows(BaseModel):
    inputs: list[list[list[float]]]


class Reply(BaseModel):
    y: list[float]


@app.post("/step")
async def step(body: Step) -> Reply:
    return Reply(y=model.step([body.session], np.array([body.inputs], np.float32))[0].tolist())


@app.post("/predict")
async def predict(body: Rows) -> Reply:
    return Reply(y=model.predict(np.array(body.inputs, np.float32))[0].tolist())


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), loop="uvloop", http="httptools", log_level="warning")
