# Apart from the rest, so that its tests need not load LibTorch.
mplan_library(mrun_seat
  SOURCES agreement.cc host_list.cc launchers.cc lifeline.cc requeue.cc roster.cc socket.cc stop_signals.cc
  PUBLIC mplan_schema)

mplan_library(mrun_launch
  SOURCES coordinator.cc devices.cc local.cc rendezvous.cc team.cc
  PUBLIC mrun_comm mrun_exec mrun_seat
  PRIVATE Torch::cpu Threads::Threads)
