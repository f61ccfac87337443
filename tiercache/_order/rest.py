"""The order of a dataset whose run was changed within an epoch: what that epoch has left, and then the usual epochs."""

from collections.abc import Iterator
from dataclasses import replace

from tiercache._order.layout import Layout
from tiercache._order.order import Block, Order


class RestOrder(Order):
    """`pool` has the samples that earlier legs have left of `epoch`."""

    def __init__(self, plain: Order, epoch: int, pool: Layout) -> None:
        super().__init__(plain.layout, *plain.choices)
        self.epoch, self._plain, self._pool = epoch, plain, pool
        numbered = pool if self.shuffle is True else Layout.of_singles(pool.samples, pool.size_bytes)
        self.rest = Order(numbered, *plain.choices)

    def first_position(self, epoch: int) -> int:
        return self.layout.samples - self._pool.samples if epoch == self.epoch else 0

    def blocks(self, epoch: int, step: int = 0, whole_node: bool = False) -> Iterator[Block]:
        if epoch != self.epoch:
            yield from self._plain.blocks(epoch, step, whole_node)
            return
        first = self.first_step(epoch)
        for block in self.rest.blocks(epoch, max(0, step - first), whole_node):
            indices, runs = block.indices, block.runs
            if self.shuffle is not True:
                indices = self._pool.index_at(indices.reshape(-1)).reshape(indices.shape)
            if runs is not None:
                runs[2] += first
            step = block.step + first
            yield replace(block, step=step, indices=indices, runs=self.runs_of(indices, step) if runs is None else runs)
