lockstep_library(scheduler SOURCES kv_pages.cc request.cc scheduler.cc PUBLIC lockstep::plan)
