find_package(OpenSSL 1.1.1 REQUIRED COMPONENTS Crypto)

# Apart from the rest, so that its tests need not load LibTorch.
mplan_library(mrun_rank_info
  SOURCES agreement.cc faults.cc heartbeat_link.cc host_list.cc launchers.cc membership.cc requeue.cc socket.cc
          stop_signals.cc stragglers.cc
  PUBLIC mplan_schema)

mplan_library(mrun_handshake
  SOURCES acceptor.cc control_store.cc handshake.cc secret.cc
  PUBLIC mrun_rank_info
  PRIVATE OpenSSL::Crypto)

mplan_library(mrun_host_limits SOURCES host_limits.cc PUBLIC mplan_schema PRIVATE mrun_paths mrun_rank_info)

mplan_library(mrun_launch
  SOURCES control_plane.cc coordinator.cc devices.cc local.cc rendezvous.cc restarts.cc torchrun_store.cc
  PUBLIC mrun_comm mrun_exec mrun_handshake mrun_rank_info
  PRIVATE mrun_host_limits Torch::cpu Threads::Threads ${CMAKE_DL_LIBS})
