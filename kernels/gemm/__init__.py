"""Dense, grouped and list GEMMs.

A call becomes a `Problem`, a problem and its knobs become a frozen `Plan`, and a plan is launched.

- `api`, `operators`, `autograd`, `gradients`: the public functions, their operators and their backward pass.
- `problem`, `arguments`: what a call asks for, and its checks.
- `schema`, `schedules`: the shape's fields, the space, and what each schedule allows.
- `launch`: a module with `supports` and `plan` for each kernel, and the cache of plans.
- `device`: the kernels, and the parts that they share.
- `tunable`, `tuning`: the declarations for the tuner, and the cost model that ranks the candidates.
- `winners`: the shipped winners, as `tiletune export` writes them.
"""
