// What a download leaves in a file's place when it goes wrong.
#pragma once

#include <string_view>

namespace dscheckpoint::interop {

// What the file is, going by its first few hundred bytes, as the cause of an error; or nothing.
std::string_view bad_download_cause(std::string_view start);
void reject_bad_download(std::string_view start); // throws that cause as ErrorKind::damaged

} // namespace dscheckpoint::interop
