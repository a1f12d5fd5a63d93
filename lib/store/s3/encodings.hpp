// How S3 spells headers and dates. Nothing here depends on the locale or the time zone.
#pragma once

#include <ctime>
#include <optional>
#include <string>
#include <string_view>

namespace dscheckpoint::store::s3 {

std::string lower_case(std::string_view ascii);
std::string trimmed(std::string_view line); // without white space at either end

// Parses a date such as 2026-03-01T12:00:00.5Z. The zone may be an offset, or missing for UTC.
std::optional<std::time_t> parse_iso_date(std::string_view spelling);
std::string compact_iso_date(std::time_t moment); // such as 20260301T120000Z

} // namespace dscheckpoint::store::s3
