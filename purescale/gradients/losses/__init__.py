"""What a plain scalar loss is a sum of, and so how to weight it over ranks and microbatches.

Each step reads the end of the loss's autograd graph: `terms` follows its sums and factors, `means` takes each
mean's count from what its node has saved, and `origins` tells the penalties on the weights. `counts` makes
one weight of them. Without gradients, `tracing` builds that much of a graph.

A graph shows neither compiled code, nor terms with no gradient, nor that a factor of 4 was `len(x)`. So
`finding` has each new form of loss that is more than a bare mean called again, and `probing` compares.
"""
