// Keeping the credentials in URLs out of messages and reports.
#pragma once

#include <string>
#include <string_view>

namespace dscheckpoint {

// Returns `text` with `***` in place of the user and password of every URL in it, and of the values
// of query parameters that carry a signature, a token or a password. A URL may have a single slash
// after its scheme, as pathlib leaves it. All other text is unchanged.
std::string hide_secrets(std::string_view text);

// Whether the part of `url` after a `?` has such a parameter.
bool has_secret_query(std::string_view url);

} // namespace dscheckpoint
