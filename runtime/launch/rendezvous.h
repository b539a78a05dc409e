// How the ranks reach rank 0, and make sure that it is their own.
#pragma once

#include "runtime/launch/lifeline.h"
#include "runtime/launch/seat.h"
#include "runtime/launch/secret.h"

namespace mplan {

// For rank 0: opens the port at which every rank's lifeline arrives.
Socket HostRendezvous(const Seat& seat);

// Where rank 0 finds that port for its own lifeline.
MeetingPoint OwnMeetingPoint(const Seat& seat, const Socket& listener);

// Returns a lifeline on which both ends have proved the secret. Throws if rank 0 is not found in time, or
// has another secret.
Lifeline JoinRendezvous(const Seat& seat, const Secret& secret, Seconds patience);

}  // namespace mplan
