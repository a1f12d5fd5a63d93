// The whole public API.
#pragma once

#include "dscheckpoint/aio.hpp"
#include "dscheckpoint/audit.hpp"
#include "dscheckpoint/background.hpp"
#include "dscheckpoint/cancellation.hpp"
#include "dscheckpoint/convert.hpp"
#include "dscheckpoint/copy.hpp"
#include "dscheckpoint/cuda.hpp"
#include "dscheckpoint/files.hpp"
#include "dscheckpoint/group.hpp"
#include "dscheckpoint/limits.hpp"
#include "dscheckpoint/manager.hpp"
#include "dscheckpoint/reader.hpp"
#include "dscheckpoint/repair.hpp"
#include "dscheckpoint/save.hpp"
