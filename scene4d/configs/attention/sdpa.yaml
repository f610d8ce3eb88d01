# @package _global_
attention: sdpa
