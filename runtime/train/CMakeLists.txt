# Apart, since mdata also works out where a run stands.
mplan_library(mrun_course SOURCES continuation.cc course.cc identity.cc retrace.cc PUBLIC mrun_checkpoint mrun_data)

mplan_library(mrun_deadline SOURCES deadline.cc PUBLIC mplan_schema)

mplan_library(mrun_train
  SOURCES batch_feed.cc disk_room.cc fp8_levels.cc model_state.cc resume.cc save_timer.cc saver.cc stepper.cc
          tensor_dump.cc trainer.cc
  PUBLIC mrun_course mrun_exec mrun_seat mrun_telemetry
  PRIVATE mrun_capture mrun_deadline mrun_hugging_face Threads::Threads)
