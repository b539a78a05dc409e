mplan_test(cluster_test SOURCES cluster_test.cc PRIVATE mplan_test_plans mrun_cluster)
