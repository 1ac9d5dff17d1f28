"""The compiler of any formula, in float32 or float64, to nests of loops. A scan is one more loop.

It compiles the formula of a single row. Either the rows then lie in the vector lanes, so that each
number of the formula is a vector of rows, or they run one by one and each nest puts an axis there.

| Modules, in reading order | Job |
|---|---|
| `products`, `hoisting` | large products as calls, and work that leaves a scan's loop |
| `lowering`, `fusing` | fewer primitives, which values get memory, and which share their loops |
| `indices`, `elements`, `memory` | positions, arithmetic on vectors, and loads and stores |
| `loops`, `sweeping`, `blocks` | the nest for one value, the loop over time, and a whole formula |
| `transposing`, `rows` | rows into lanes, and the function that runs all the rows |
| `independence`, `passes` | whether rows stay apart, and a row's two passes |
| `arranging`, `routine` | how many rows run side by side, and the passes on a call's arrays |
"""
