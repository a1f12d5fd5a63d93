// A limit on the rate of reading, set at the seam so that it binds every reader.
#pragma once

#include "dscheckpoint/options.hpp"

namespace dscheckpoint::auditing {

// Options under which all reads together stay within the rate; 0 changes nothing. The operations
// that use them must run on the calling thread. A cancellation ends all waiting at once.
IoOptions with_rate_limit(IoOptions options, std::uint64_t bytes_per_second);

} // namespace dscheckpoint::auditing
