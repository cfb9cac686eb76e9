"""Runs a session over a Ray dataset, on as many machines as the cluster has."""

from collections.abc import Iterable, Mapping

import numpy as np
import ray
import ray.data

from fuseline._arrays import Array
from fuseline._session import Session

__all__ = ["Predictor", "predict"]


class Predictor:
    """The callable class for `Dataset.map_batches`. Each actor has one, with its own session.

    The columns named after the model's inputs give way to its outputs; the others pass through.
    Rows may differ in shape.

    Args:
        session: It reaches the actors as a pickle.
        stack: If false, a row holds the inputs of one call. If true, it holds one slice along their
            first axis, and the rows of a batch that have equal shapes run as one call.
    """

    def __init__(self, session: Session, *, stack: bool = False) -> None:
        self._session = session
        self._stack = stack

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        names = self._session.input_names
        if missing := [name for name in names if name not in batch]:
            raise ValueError(f"the model needs the columns {missing}; there are {list(batch)}")
        rows = [
            dict(zip(names, map(np.asarray, cells), strict=True))
            for cells in zip(*(batch[name] for name in names), strict=True)
        ]
        results = self._run_stacked(rows) if self._stack else [*map(self._session.run, rows)]
        others = {name: column for name, column in batch.items() if name not in names}
        return others | {
            name: [result[name] for result in results] for name in self._session.output_names
        }

    def _run_stacked(self, rows: list[dict[str, Array]]) -> list[dict[str, Array]]:
        results: list[dict[str, Array]] = [{} for _ in rows]
        for group in _group_by_shape(rows):
            inputs = {name: np.stack([rows[i][name] for i in group]) for name in rows[0]}
            for name, output in self._session.run(inputs).items():
                if output.shape[:1] != (len(group),):
                    raise ValueError(
                        f"output '{name}' has shape {output.shape}, which does not give a slice "
                        f"to each of {len(group)} stacked rows"
                    )
                for i, part in zip(group, output, strict=True):
                    results[i][name] = part
        return results


def _group_by_shape(rows: list[dict[str, Array]]) -> Iterable[list[int]]:
    groups: dict[tuple[tuple[int, ...], ...], list[int]] = {}
    for i, row in enumerate(rows):
        groups.setdefault(tuple(cell.shape for cell in row.values()), []).append(i)
    return groups.values()


def predict(
    dataset: ray.data.Dataset,
    session: Session,
    *,
    actors: int | None = None,
    batch_size: int = 1,
    stack: bool = False,
) -> ray.data.Dataset:
    """`dataset.map_batches` with a `Predictor`, and with the resources that suit the cluster.

    If the cluster has GPUs and the session was not made with `device="cpu"`, each actor takes one.
    Otherwise it takes a CPU for each of the session's `threads`, which is 1 unless it was given.

    Args:
        actors: The most actors. By default one for each GPU; on CPUs, Ray scales their number.
        batch_size: The rows that an actor takes at a time.
        stack: As for `Predictor`.
    """
    cluster = ray.cluster_resources()
    gpus = int(cluster.get("GPU", 0))
    options = dict(session._options)
    if options["device"].startswith("cuda:"):
        raise ValueError('Ray gives each actor a GPU of its own choice, so use device="cuda"')
    # Actors keep their CPUs for good, so some must be left for the tasks that feed them.
    if options["device"] == "cuda" or (options["device"] == "auto" and gpus > 0):
        pool = ray.data.ActorPoolStrategy(size=min(actors or gpus, gpus) or actors)
        resources = {"num_gpus": 1, "num_cpus": 0}
    else:
        threads = options["threads"] = options["threads"] or 1
        session = Session(session._model, **options)
        takes_all = threads == cluster.get("CPU")
        pool = ray.data.ActorPoolStrategy(min_size=1, max_size=1 if takes_all else actors)
        resources = {"num_cpus": threads - 1 if takes_all else threads}
    return dataset.map_batches(
        Predictor,
        fn_constructor_args=(session,),
        fn_constructor_kwargs={"stack": stack},
        batch_size=batch_size,
        compute=pool,
        **resources,
    )
