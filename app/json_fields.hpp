// The JSON form of the library's structs. docs/cli.md lists the fields.
#pragma once

#include "dscheckpoint/error.hpp"
#include "dscheckpoint/manifest.hpp"
#include "dscheckpoint/options.hpp"
#include "format/json.hpp"

namespace dscheckpoint::cli {

void string_or_null(json::Writer& out, const std::string& value);
void write_json(json::Writer& out, const Fault& fault);
void write_json(json::Writer& out, std::span<const Fault> faults);
void write_json(json::Writer& out, const Statistics& statistics);
void write_json(json::Writer& out, const Metadata& metadata);

// An array with an object for each item.
template <class Item, class WriteMembers>
json::Writer objects(const std::vector<Item>& items, WriteMembers write_members) {
  json::Writer out;
  out.begin_array();
  for (const Item& item : items) {
    write_members(out.begin_object(), item);
    out.end_object();
  }
  out.end_array();
  return out;
}

} // namespace dscheckpoint::cli
