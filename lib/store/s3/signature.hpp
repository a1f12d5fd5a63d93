// AWS Signature Version 4. libcurl can sign too, but its versions disagree on awkward keys.
#pragma once

#include "store/s3/credentials.hpp"
#include "store/s3/http.hpp"

namespace dscheckpoint::store::s3 {

// Adds the headers that authenticate `request`. They cover its URL and all of its present headers,
// but not its body. The URL must be percent-encoded, and its query sorted by name.
void sign(HttpRequest& request, const Credentials& credentials, const std::string& region);

} // namespace dscheckpoint::store::s3
