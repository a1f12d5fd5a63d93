// What a process has learnt about the server behind a bucket, in words for `doctor`.
#pragma once

#include <string>

namespace dscheckpoint::store {

struct ServerHabits {
  std::string conditions;      // how its conditional writes differ from Amazon's; usually empty
  std::string uploads;         // how damage on the way up is caught; empty if nothing is known
  bool checks_uploads = false; // the server itself refuses a damaged upload
};

} // namespace dscheckpoint::store
