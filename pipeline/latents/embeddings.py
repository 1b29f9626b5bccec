"""The driver's part in embedding a dataset's instructions with the text encoder, for a latent layer.

Each distinct text is embedded once. The results wait in the spool, which is the build's temporary file of arrays, and
are stored as two tables when the version is published.
"""

import hashlib
from collections.abc import Sequence

import msgspec
import numpy as np

from roboshard.format import npy
from roboshard.format.manifest import TextEmbeddings, canonical_json
from roboshard.format.npy import Array
from roboshard.pipeline.executors import Executor
from roboshard.pipeline.latents import models
from roboshard.pipeline.latents.weights import Weights
from roboshard.pipeline.spool import Parked, Spool
from roboshard.store.objects import write_table
from roboshard.store.receipts import Receipt
from roboshard.store.storage import Storage

_TEXTS_PER_TASK = 256
_REVISION = 1  # of how texts are embedded. It is part of each task's key, so raising it voids the saved results


def embed_texts(
    texts: Sequence[str], weights: Weights, dtype: str, encoders: Executor, storage: Storage, spool: Spool
) -> list[Parked]:
    """Embed texts on the encoders. Each task's result is also saved in the store as a receipt, which a rerun reuses.

    Args:
        texts: The distinct texts.
        weights: The text encoder's checkpoint.
        dtype: What the model runs in.
        encoders: The workers that run it.
        storage: The store's storage.
        spool: Where the embeddings are put.

    Returns:
        For each text, in order, where its float16 (tokens, D) embedding is in the spool.
    """
    tasks = [
        models.TextTask(weights, dtype, texts[start : start + _TEXTS_PER_TASK])
        for start in range(0, len(texts), _TEXTS_PER_TASK)
    ]
    results: dict[int, list[Parked]] = {}  # by the task's index
    for index, task in enumerate(tasks):
        receipt = Receipt.load(storage, _receipt_key(task))
        if receipt:
            results[index] = _move_to_spool(receipt, spool)

    todo = [index for index in range(len(tasks)) if index not in results]
    for index_in_todo, embeddings in encoders.run(models.embed, [tasks[index] for index in todo]):
        index = todo[index_in_todo]
        npy_files = [npy.dumps(embedding) for embedding in embeddings]
        receipt = Receipt(shard=None, rows=msgspec.msgpack.encode(npy_files), faults={})
        receipt.save(storage, _receipt_key(tasks[index]))
        results[index] = _move_to_spool(receipt, spool)
    return [embedding for index in range(len(tasks)) for embedding in results[index]]


def _receipt_key(task: models.TextTask) -> str:
    return hashlib.sha256(canonical_json(["text", _REVISION, task.weights.blob, task.dtype, task.texts])).hexdigest()


def _move_to_spool(receipt: Receipt, spool: Spool) -> list[Parked]:
    return [spool.park(npy.view(npy_file)) for npy_file in msgspec.msgpack.decode(receipt.rows)]


def write_embeddings(
    embeddings: list[Parked], weights: Weights, prompt: str | None, storage: Storage, spool: Spool
) -> TextEmbeddings:
    """Store embeddings as two tables: all their tokens concatenated, and the row at which each text starts.

    Args:
        embeddings: What `embed_texts` returned.
        weights: The checkpoint that made them.
        prompt: The one text that was embedded in place of every instruction, if that was asked for.
        storage: Where the tables are written.
        spool: Where the embeddings are.

    Returns:
        Their entry for the manifest.
    """
    token_counts = [embedding.shape[0] for embedding in embeddings]
    starts: Array = np.cumsum([0, *token_counts])  # with the total at the end
    shape = (sum(token_counts), embeddings[0].shape[1])
    tokens_table = write_table(storage, np.dtype("<f2"), shape, map(spool.fetch, embeddings))
    starts_table = write_table(storage, np.dtype("<i8"), starts.shape, [starts])
    return TextEmbeddings(weights.blob, prompt, tokens_table, starts_table)
