# @package _global_
attention: auto
