# @package _global_
tasks: [geo]
