// Writing an object as a stream of parts, many at a time.
#pragma once

#include "store/s3/folder.hpp"

namespace dscheckpoint::store::s3 {

// While a multipart upload is open, the object NAME.upload holds its ID. That is how an abandoned
// one is found: MinIO lists uploads only for a whole key, and AWS only with one more permission.
inline constexpr std::string_view upload_suffix = ".upload";

std::shared_ptr<ObjectWriter> begin_upload(const Folder& folder, std::string_view name,
                                           WriteHints hints);

} // namespace dscheckpoint::store::s3
