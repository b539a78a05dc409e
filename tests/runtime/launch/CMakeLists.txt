mplan_test(launch_test SOURCES launch_test.cc stop_signals_test.cc stragglers_test.cc PRIVATE mrun_rank_info)
mplan_test(handshake_test SOURCES handshake_test.cc PRIVATE mrun_handshake)
mplan_test(job_test SOURCES deadline_test.cc host_limits_test.cc PRIVATE mrun_deadline mrun_host_limits)
mplan_test(watch_test SOURCES watch_test.cc PRIVATE mrun_launch)
