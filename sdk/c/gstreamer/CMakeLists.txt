pkg_check_modules(GSTREAMER IMPORTED_TARGET
  gstreamer-video-1.0>=1.22 gstreamer-base-1.0 gstreamer-allocators-1.0)
if(NOT GSTREAMER_FOUND)
  message(STATUS "The GStreamer element is left out: it needs the headers of gst-plugins-base")
  return()
endif()

add_library(gstinferd MODULE
  allocator.c caller.c element.c formats.c frames.c result.c values.c)
set_target_properties(gstinferd PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF C_VISIBILITY_PRESET hidden)
target_compile_definitions(gstinferd PRIVATE
  _GNU_SOURCE _FILE_OFFSET_BITS=64 PACKAGE="inferd" VERSION="${PROJECT_VERSION}")
target_compile_options(gstinferd PRIVATE -Wall -Wextra -Wpedantic -Wshadow -Wconversion)

# The element is one file with a libaie of its own, which the program that loads it does not see.
target_link_libraries(gstinferd PRIVATE aie_static PkgConfig::GSTREAMER m)
target_link_options(gstinferd PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)

pkg_check_modules(ANALYTICS IMPORTED_TARGET gstreamer-analytics-1.0)
if(ANALYTICS_FOUND)
  target_sources(gstinferd PRIVATE analytics.c)
  target_compile_definitions(gstinferd PRIVATE HAVE_ANALYTICS)
  target_link_libraries(gstinferd PRIVATE PkgConfig::ANALYTICS)
endif()

install(TARGETS gstinferd DESTINATION ${CMAKE_INSTALL_LIBDIR}/gstreamer-1.0)
