# For a stage whose `advance` takes one tick.

include "by_shape.pxi"


cdef inline void advance_block(ThisStage stage, Shape s, const Block* block) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(block.count):
        stage.advance(s, block, &block.ticks[i])
