"""A single pass over the data as a solver, so that `solve_many` distributes it like any other."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from moejax.core.batch import Batch
from moejax.core.solver import Solver, SolverState, Status, create_state
from moejax.core.tree import PyTree, get_float_dtype, pytree_dataclass, static_field


@pytree_dataclass
class BlockSum(Solver):
    """One pass whose result is the sum over blocks of `function(*static_arguments, params, block)`.

    Attributes:
        function: Returns a tuple of arrays.
        static_arguments: Its leading arguments.
        output_shapes: The shapes of those arrays.
        sample_values: An estimate of its intermediate values for each sample.
        fast_compile: Whether compile time matters more than run time.
    """

    function: Callable[..., PyTree] = static_field()
    static_arguments: tuple = static_field()
    output_shapes: tuple = static_field()
    sample_values: int = static_field(default=128)
    fast_compile: bool = static_field(default=False)
    max_steps: float = 1.0

    def count_sample_values(self, params: PyTree, batch: Batch) -> int:
        return self.sample_values

    def init_state(self, params: PyTree, key_data: Array) -> SolverState:
        zeros = [jnp.zeros(shape, get_float_dtype(params)) for shape in self.output_shapes]
        return create_state(params, zeros)

    def accumulate(self, prepared: PyTree, block: Batch) -> list[Array]:
        return list(self.function(*self.static_arguments, prepared, block))

    def update(self, state: SolverState, totals: PyTree) -> SolverState:
        return state._replace(aux=totals, status=jnp.int32(Status.CONVERGED))

    def get_result(self, state: SolverState) -> PyTree:
        return state.aux
