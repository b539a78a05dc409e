mplan_library(mrun_exec SOURCES compute_timer.cc executor.cc expert_dispatcher.cc op_marks.cc profiler.cc progress.cc side_calls.cc PUBLIC mrun_device)
