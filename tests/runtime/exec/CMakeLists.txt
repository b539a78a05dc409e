mplan_test(executor_test SOURCES executor_test.cc graph_cuts_test.cc op_marks_test.cc shuffled_streams_test.cc PRIVATE mrun_exec mplan_test_plans)
