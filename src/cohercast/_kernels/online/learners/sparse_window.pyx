"""The learner for `window=` where K and L would be too large: all candidates come from sparse solves in Python."""

cimport cython
cimport numpy as cnp

from cohercast._kernels.online.learners.base_errors cimport leaf_targets
from cohercast._kernels.online.learners.held_prior cimport Holding, VariancePrior, describe_holding, renew_prior
from cohercast._kernels.online.stage cimport Block, Projector, Tick
from cohercast._kernels.platform.lanes cimport flush_subnormals, restore_subnormals

cnp.import_array()


cdef inline object view(const double* data, Py_ssize_t count):
    return cnp.PyArray_SimpleNewFromData(1, <cnp.npy_intp*>&count, cnp.NPY_DOUBLE, <void*>data)


@cython.final
cdef class SparseWindow(Projector):
    cdef object solver
    cdef Holding holding
    cdef Py_ssize_t leaves, powers, strengths, candidates, state_size
    cdef double largest_imputed

    def __init__(self, model, part):
        super().__init__(model, part)
        self.solver, self.leaves = model.window_solver, model.scratch(self.shape.m_padded)
        self.candidates, self.largest_imputed = model.candidates.count, model.candidates.largest_imputed
        self.state_size = model.state.size
        describe_holding(&self.holding, model)
        self.powers, self.strengths = model.scratch(self.shape.p_padded), model.scratch(self.holding.systems)

    cdef void run(self, const Block* block) noexcept nogil:
        cdef Py_ssize_t i
        restore_subnormals(block.callers_mode)  # a thread that BLAS starts here keeps this mode for good
        with gil:
            try:
                for i in range(block.count):
                    self.advance(block, &block.ticks[i])
            except BaseException as error:
                self.failure = error
        flush_subnormals()

    cdef void advance(self, const Block* block, const Tick* tick) except *:
        cdef Py_ssize_t p = self.shape.p, count = self.candidates
        state = view(block.state, self.state_size)
        if tick.learns:
            errors = leaf_targets(self.shape, &self.row, tick, self.largest_imputed, block.scratch + self.leaves)
            self.solver.learn(
                state, view(tick.due + self.row.inputs, p), view(errors, self.shape.m),
                tick.scalars.weight, tick.scalars.decay, tick.due[self.row.row_variance],
            )
            if self.holding.systems:
                self.follow_prior(block, tick, state)
        if tick.issued:
            self.solver.solve(
                state, block.horizon, tick.scalars.pending, view(tick.now + self.row.inputs, p),
                view(tick.absent, p) > 0 if tick.gappy else None,
                view(tick.variances, 3 * self.shape.nodes_padded).reshape(-1, self.shape.nodes_padded),
                view(tick.now + self.row.candidates, count * self.shape.m_padded).reshape(count, -1)[:, :self.shape.m],
                view(tick.now + self.row.leverages, count), view(tick.now + self.row.distances, count),
            )

    cdef void follow_prior(self, const Block* block, const Tick* tick, state) except *:
        cdef double* scratch = block.scratch
        cdef VariancePrior present = VariancePrior(tick.variances, scratch + self.powers, scratch + self.strengths)
        rows = self.solver.describe_prior(
            state, block.horizon, tick.scalars.pending, view(present.powers, self.shape.p),
            view(present.strengths, self.holding.systems),
        )
        renew_prior(self.shape, &self.holding, block.state, present, rows)

    cdef void project(self, const Block* block, const double* variances, const double* x, double* z) noexcept nogil:
        cdef Py_ssize_t k = self.shape.k
        restore_subnormals(block.callers_mode)
        with gil:
            try:
                view(z, k)[:] = self.solver.project(view(variances, self.shape.nodes_padded), view(x, k))
            except BaseException as error:
                self.failure = error
        flush_subnormals()
