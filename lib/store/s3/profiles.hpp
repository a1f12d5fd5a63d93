// The files ~/.aws/config and ~/.aws/credentials, read as botocore reads them.
#pragma once

#include <map>
#include <string>

namespace dscheckpoint::store::s3 {

// A section's settings by name. A nested one, such as addressing_style under s3, has a dotted name.
using Profile = std::map<std::string, std::string>;
using Sections = std::map<std::string, Profile>; // by a name such as "profile lab", without quotes

// Reads the file that the variable `override_name` names, or else `usual` in the home folder. A
// missing file has no sections. A malformed line is refused by its number, and is never shown.
Sections read_aws_file(const char* override_name, const char* usual);

std::string value_in(const Profile& profile, const std::string& name); // empty if it is not there

} // namespace dscheckpoint::store::s3
