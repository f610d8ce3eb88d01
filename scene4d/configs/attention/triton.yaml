# @package _global_
attention: triton
