# Print the results of a sweep as a table, beside the paper's figures.
#
#   scene4d table sweep=outputs/tables/tasks_small format=latex
#
# Writes table.md, table.csv and table.tex.
out: null # the run directory; null is outputs/table/<time>
sweep: ??? # the directory of a sweep or a search
format: markdown # or csv, latex: the format to print
metrics: null # such as [depth/abs_rel,detection/mAP]; null takes the recipe's columns, or else every headline metric
