# @package _global_
tasks: [geo, det, occ, gs]
