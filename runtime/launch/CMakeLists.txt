find_package(OpenSSL 1.1.1 REQUIRED COMPONENTS Crypto)

# Apart from the rest, so that its tests need not load LibTorch.
mplan_library(mrun_seat
  SOURCES agreement.cc host_list.cc launchers.cc lifeline.cc requeue.cc roster.cc socket.cc stop_signals.cc
  PUBLIC mplan_schema)

mplan_library(mrun_meeting
  SOURCES door.cc handshake.cc lifeline_store.cc secret.cc
  PUBLIC mrun_seat
  PRIVATE OpenSSL::Crypto)

mplan_library(mrun_host_limits SOURCES host_limits.cc PUBLIC mplan_schema PRIVATE mrun_paths mrun_seat)

mplan_library(mrun_launch
  SOURCES coordinator.cc devices.cc local.cc rendezvous.cc team.cc torchrun_store.cc
  PUBLIC mrun_comm mrun_exec mrun_meeting mrun_seat
  PRIVATE mrun_host_limits Torch::cpu Threads::Threads ${CMAKE_DL_LIBS})
