# SWIFT on one trial of RegDB, for a GPU. Neither its accuracy nor its time has been measured.
_BASE_: [../../configs/datasets/regdb.yaml, ../../configs/stages/swift_gpu.yaml]
