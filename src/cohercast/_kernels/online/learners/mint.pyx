"""Schafer and Strimmer's intensity g: the correlations' summed sampling variance over their summed squares."""

cimport cython

from cohercast._kernels.linalg.vectors cimport fill, rank_one_update
from cohercast._kernels.online.stage cimport Block, Stage, Tick
from cohercast._kernels.platform.lanes cimport LANES, vec
from cohercast._kernels.platform.members cimport fused


cdef struct State:
    Py_ssize_t moments, squared_moments, rows, squared_rows, data_weight


@cython.final
cdef class Mint(Stage):
    cdef State at
    cdef double forgetting
    cdef Py_ssize_t squares, signals, fourths

    def __init__(self, model, part):
        super().__init__(model, part)
        self.at, self.forgetting = model.offsets(part), part.constants["forgetting"]
        self.squares, self.signals, self.fourths = [model.scratch(self.shape.nodes_padded) for _ in range(3)]

    cdef void run(self, const Block* block) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(block.count):
            if block.ticks[i].learns:
                self.learn(block, &block.ticks[i])
            block.ticks[i].scalars.data_weight = block.state[self.at.data_weight]

    cdef void learn(self, const Block* block, const Tick* tick) noexcept nogil:
        cdef Py_ssize_t i, j, nodes = self.shape.nodes_padded
        cdef double* moments = block.state + self.at.moments
        cdef double* squared_moments = block.state + self.at.squared_moments
        cdef double* squares = block.scratch + self.squares
        cdef double* signals = block.scratch + self.signals
        cdef double* fourths = block.scratch + self.fourths
        cdef double decay = self.forgetting * tick.scalars.decay, weight = tick.scalars.weight
        cdef double rows = decay * block.state[self.at.rows] + weight
        cdef double squared_rows = decay * decay * block.state[self.at.squared_rows] + weight * weight
        cdef double inverse, signal = 0, fourth = 0, intensity = 1, spare_rows = rows * rows / squared_rows - 1
        cdef vec moment
        for j in range(nodes // LANES):
            (<vec*>squares)[j] = (<vec*>tick.target)[j] * (<vec*>tick.target)[j]
        rank_one_update(moments, nodes, nodes, nodes, decay, weight, tick.target, tick.target)
        rank_one_update(squared_moments, nodes, nodes, nodes, decay, weight, squares, squares)

        fill(signals, 0, nodes)
        fill(fourths, 0, nodes)
        for i in range(nodes):  # each pair once: a node's column is summed over the rows before its own
            inverse = 1 / moments[i * nodes + i] if moments[i * nodes + i] > 0 else 0
            signal += signals[i] * inverse
            fourth += fourths[i] * inverse
            for j in range((i + 1) // LANES, nodes // LANES):
                moment = (<vec*>(moments + i * nodes))[j]
                (<vec*>signals)[j] = fused(moment * inverse, moment, (<vec*>signals)[j])
                (<vec*>fourths)[j] = fused(inverse, (<vec*>(squared_moments + i * nodes))[j], (<vec*>fourths)[j])
        if signal > 0 and spare_rows > 0.5:
            intensity = min(max((fourth * rows - signal) / (spare_rows * signal), 0), 1)
        block.state[self.at.rows], block.state[self.at.squared_rows] = rows, squared_rows
        block.state[self.at.data_weight] = 1 - intensity
