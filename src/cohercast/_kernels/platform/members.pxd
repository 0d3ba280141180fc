# The tick advances a group of models together, and is built twice. In the lone build a group is one model,
# and a vector holds consecutive nodes. In the fleet build a vector holds one node of LANES members.
#
# A branch is therefore taken when any member needs it, and must leave the others' numbers as they were.

from cohercast._kernels.platform.lanes cimport vec


cdef extern from "members.h" nogil:
    enum:
        GROUP "((Py_ssize_t)GROUP)"  # members in a group
        WIDTH "((size_t)(LANES / GROUP))"  # nodes in a vector
        PAD "((Py_ssize_t)PAD)"  # arrays are padded with zeros to a multiple of this many nodes
    ctypedef double real  # one number for each member
    ctypedef unsigned Members  # some of the group, a bit each
    const Members EVERYONE

    real each(double value)
    double of_member(real value, Py_ssize_t member)
    Members above(real a, real b)
    real most(real a, real b)
    real least(real a, real b)
    real real_root(real value)
    # These two take vectors too. `only` is for code that runs when there are such members: a lone one needs no test.
    real pick(Members members, real yes, real no)
    real only(Members members, real yes, real no)

    vec widen(real value)
    vec fused(vec a, vec b, vec c)  # a b + c. The compiler fuses nothing itself, so that both builds round alike
    vec fused_less(vec a, vec b, vec c)  # c - a b
    Members above_anywhere(vec a, vec b)
    real node_sum(vec v)
    vec next_nodes(vec a, vec b)
    vec with_node(vec v, Py_ssize_t position, real value)
    void transpose_nodes(vec* square)
