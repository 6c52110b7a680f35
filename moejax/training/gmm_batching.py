"""Batching the Gaussian mixtures of several fits that are otherwise independent, such as the folds of a model.

Such a fit is a generator. It yields a `FitRequest` where it needs mixtures, and is resumed with their `GMMFits`.
"""

from collections import defaultdict
from collections.abc import Generator, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from moejax.core.tree import tree_take
from moejax.execution.storage import is_large_map
from moejax.gmm.distribution import GMMParams
from moejax.training.gmm_fitting import NO_INITIAL_PARAMS, Datasets, GMMConfig, GMMFits, fit_mixtures


class FitRequest(NamedTuple):
    """One mixture for each of the data sets, of `n_components[i]` Gaussians, from each of the `seeds`."""

    data: Datasets
    config: GMMConfig
    n_components: np.ndarray
    seeds: np.ndarray
    initial_params: GMMParams = NO_INITIAL_PARAMS


type PendingFit[T] = Generator[FitRequest, GMMFits, T]


def _get_batch_key(request: FitRequest) -> Hashable:
    """Return a value that is equal for requests that can share a batch."""
    if is_large_map(request.data.x) or any(field is not None for field in request.initial_params):
        return id(request)
    return request.config, len(request.seeds), request.data.dtype, request.data.x.shape[1]


def _fit_batch(requests: Sequence[FitRequest]) -> list[GMMFits]:
    first, datasets = requests[0], [request.data for request in requests]
    data, counts = first.data, [len(request.n_components) for request in requests]
    if len(requests) > 1:
        x, weight, sizes = map(np.concatenate, zip(*(dataset[:3] for dataset in datasets), strict=True))
        data = Datasets(x, weight, sizes, data.dtype, any(dataset.has_missing for dataset in datasets))
    n_components = np.concatenate([request.n_components for request in requests])
    seeds = np.repeat([request.seeds for request in requests], counts, 0)
    fits = fit_mixtures(data, first.config, n_components, np.arange(sum(counts)), seeds, first.initial_params)
    results = []
    for request, stop, count in zip(requests, np.cumsum(counts), counts, strict=True):
        best, statuses = tree_take(fits, slice(stop - count, stop))
        params = GMMParams(*(leaf[:, : request.n_components.max()] for leaf in best.params))
        results.append(GMMFits(best._replace(params=params), statuses))
    return results


def run_fits[T](fits: Sequence[PendingFit[T]]) -> list[T]:
    """Run every fit to its end, and return the results. The requests that are pending together are batched."""
    results: list[Any] = [None] * len(fits)
    replies: dict[int, Any] = dict.fromkeys(range(len(fits)))
    while replies:
        batches: dict[Hashable, dict[int, FitRequest]] = defaultdict(dict)
        for index, reply in replies.items():
            try:
                request = fits[index].send(reply)
            except StopIteration as stop:
                results[index] = stop.value
            else:
                batches[_get_batch_key(request)][index] = request
        replies = {}
        for requests in batches.values():
            replies.update(zip(requests, _fit_batch(list(requests.values())), strict=True))
    return results
