"""A factorization machine that is learnt online by FTRL-Proximal, within a memory budget.

`model.Model` is what the rest of the package uses. To read the algorithm, go in this order:

    ftrl         the optimiser, for one weight and for one vector
    logit        the prediction for one example
    fm           the learning step, and the kernel that runs it over a batch
    sampling     the weight of that step, where negatives are sampled
    tuning       the scales and the decay rate that each field learns

The rest keeps the features: `table`, `lookup`, `admission`, `clock`, `eviction` and `state`.
`history` and `counters` keep the past of values, and `fields` reports on each field.
`workspace` and `simd` have the types that the kernels share.
"""
