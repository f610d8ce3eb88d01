# @package _global_
tasks: [occ]
