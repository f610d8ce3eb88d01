# @package _global_
tasks: [det]
