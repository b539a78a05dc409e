# A library, so that it is optimised: the sweeps spend their time in it.
mplan_library(mplan_test_plans
  SOURCES plans.cc verify/expansion.cc
  PUBLIC mplan_compiler mplan_verify)

mplan_test(compiler_test
  SOURCES passes/fuse_activations_test.cc passes/keys_test.cc passes/packing_test.cc pipeline/calls_test.cc
          verify/faults_test.cc verify/heads_and_documents_test.cc verify/sweep_test.cc verify/taps_test.cc
  PRIVATE mplan_test_plans)
