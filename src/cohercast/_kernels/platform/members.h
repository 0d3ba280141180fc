/* The two ways in which the tick fills a vector. members.pxd describes each name. */
#ifndef COHERCAST_MEMBERS_H
#define COHERCAST_MEMBERS_H

#include "lanes.h"

typedef unsigned Members;
#define widen(value) ((value) - (vec){0})
#define fused(a, b, c) multiply_add(widen(a), widen(b), c)
#define fused_less(a, b, c) less_product(widen(a), widen(b), c)

#if defined(COHERCAST_MEMBER_LANES)
typedef vec real;
#define GROUP LANES
#define PAD 1
#define each widen
#define of_member lane
#define above(a, b) lanes_above(widen(a), widen(b))
#define pick(members, yes, no) pick_lanes(members, widen(yes), widen(no))
#define only pick
#define most(a, b) larger(widen(a), widen(b))
#define least(a, b) smaller(widen(a), widen(b))
#define real_root root
#define above_anywhere lanes_above
#define node_sum(v) (v)
#define next_nodes(a, b) (b)
#define with_node(v, position, value) (value)
#define transpose_nodes(square)
#else
typedef double real;
#define GROUP 1
#define PAD 8
#define each(value) (value)
#define of_member(value, member) (value)
#define above(a, b) ((Members)((a) > (b)))
#define pick(members, yes, no) ((members) ? (yes) : (no))
#define only(members, yes, no) (yes)
HELPER real most(real a, real b) { return a > b ? a : b; }
HELPER real least(real a, real b) { return a < b ? a : b; }
#define real_root __builtin_sqrt
#define above_anywhere(a, b) ((Members)any_above(a, b))
#define node_sum lane_sum
#define next_nodes next_lanes
#define with_node with_lane
#define transpose_nodes transpose
#endif

#define EVERYONE ((1u << GROUP) - 1)

#endif
