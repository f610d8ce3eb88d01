# @package _global_
attention: xformers
